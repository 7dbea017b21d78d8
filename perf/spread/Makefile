SPDK_ROOT_DIR := /spdk
include $(SPDK_ROOT_DIR)/mk/spdk.common.mk
include $(SPDK_ROOT_DIR)/mk/spdk.modules.mk

APP = nvme_spread
C_SRCS := spread.c
CFLAGS += -Werror
SPDK_LIB_LIST += $(SOCK_MODULES_LIST) nvme

include $(SPDK_ROOT_DIR)/mk/spdk.app.mk
