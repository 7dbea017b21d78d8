# The shim needs Ceph's internal headers and seldom changes, so the Dockerfile compiles it in a stage of its own.
CEPH_SHIM ?= /opt/ceph-shim/session.o
CEPH_PRIVATE_LIBS := /usr/lib/$(shell $(CC) -print-multiarch)/ceph

LDLIBS += $(CEPH_SHIM) $(CEPH_PRIVATE_LIBS)/libceph-common.so.2 -Wl,-rpath,$(CEPH_PRIVATE_LIBS)
$(BUILD)/nvmf_tgt: $(CEPH_SHIM)

DIRECT_TESTS := $(BUILD)/decoder_fuzz $(BUILD)/osd_queue_test
$(BUILD)/osd_queue_test: $(BUILD)/direct/osd_queue.c.o
$(DIRECT_TESTS): $(BUILD)/%: $(BUILD)/direct/%.c.o \
		$(foreach name,authorizer_test connection handshake osd_message frame,$(BUILD)/direct/$(name).c.o)
	$(CC) $(COMMON_FLAGS) $(LDFLAGS) -o $@ $^ -L$(SPDK_DIR)/build/lib -lspdk_util -lspdk_log $(SYSTEM_LIBS)
