# Builds build/nvmf_tgt against a built SPDK tree to which patches/ has been applied.
SPDK_DIR ?= /spdk
BUILD ?= build
# For instance SANITIZE=address,undefined, with a BUILD folder of its own.
SANITIZE ?=

# From the bottom up: see check-layers.
SHARED_LAYERS := util msgr osd rbd direct bdev admin
SOURCES := $(wildcard $(SHARED_LAYERS:%=%/*.c) nvmf/*.c)
OBJECTS := $(SOURCES:%=$(BUILD)/%.o)

PKG_CONFIG := PKG_CONFIG_PATH=$(SPDK_DIR)/build/lib/pkgconfig pkg-config
# Named one by one: SPDK's packages would bring in every module, its own RBD one included.
SPDK_MODULES := event_nvmf event_scheduler event_bdev event_accel event_vmd event_sock event_iobuf event_keyring event \
	nvmf nvme vfio_user rdma_provider rdma_utils bdev bdev_null notify accel dma vmd sock sock_posix keyring init \
	thread trace rpc jsonrpc json util log
SPDK_LIBS := $(SPDK_MODULES:%=-lspdk_%) $(filter-out $(SPDK_MODULES:%=-lspdk_%),$(shell $(PKG_CONFIG) --libs spdk_env_dpdk))
SYSTEM_LIBS := $(shell $(PKG_CONFIG) --libs --static spdk_syslibs)

CPPFLAGS += -D_GNU_SOURCE -iquote . -isystem $(SPDK_DIR)/include -isystem $(SPDK_DIR)/lib \
	-isystem $(SPDK_DIR)/dpdk/build/include -MD -MP
COMMON_FLAGS := -O2 -g -pthread -fno-strict-aliasing -fstack-protector-strong -Wall -Wextra -Werror \
	-Wno-unused-parameter -Wno-missing-field-initializers $(if $(SANITIZE),-fsanitize=$(SANITIZE))
CFLAGS += -std=gnu11 -Wmissing-prototypes -Wshadow $(COMMON_FLAGS)
LDFLAGS += -L$(SPDK_DIR)/build/libvfio-user/usr/local/lib
# The shim needs Ceph's internal headers and seldom changes, so the Dockerfile compiles it in a stage of its own.
CEPH_SHIM ?= /opt/ceph-shim/session.o
CEPH_PRIVATE_LIBS := /usr/lib/$(shell $(CC) -print-multiarch)/ceph
LDLIBS += -lrbd -lrados $(if $(SANITIZE),,-lmimalloc) \
	$(CEPH_SHIM) $(CEPH_PRIVATE_LIBS)/libceph-common.so.2 -Wl,-rpath,$(CEPH_PRIVATE_LIBS)
# librbd is to call our own version of this function: see rbd/unlock.c.
LDLIBS += -l:libcryptsetup.so.12 -Wl,--export-dynamic-symbol=crypt_volume_key_get

all: $(BUILD)/nvmf_tgt

# SPDK's modules register themselves from constructors, so nothing refers to them by name.
$(BUILD)/nvmf_tgt: $(OBJECTS) $(CEPH_SHIM) $(wildcard $(SPDK_DIR)/build/lib/*.a)
	$(CXX) $(COMMON_FLAGS) $(LDFLAGS) -Wl,-z,relro,-z,now,-z,noexecstack -o $@ $(OBJECTS) \
		-Wl,--wrap=accept,--wrap=memfd_create,--wrap=spdk_env_init,--wrap=SSL_set_psk_find_session_callback \
		-Wl,--wrap=nvmf_bdev_ctrlr_copy_cmd \
		-Wl,--no-as-needed $(LDLIBS) -Wl,--as-needed \
		-Wl,--whole-archive,-Bstatic $(SPDK_LIBS) -Wl,--no-whole-archive,-Bdynamic $(SYSTEM_LIBS)

$(BUILD)/%.c.o: %.c
	@mkdir -p $(@D)
	$(CC) $(CPPFLAGS) $(CFLAGS) -c -o $@ $<

clean:
	rm -rf $(BUILD)

.PHONY: all clean
-include $(OBJECTS:.o=.d)
