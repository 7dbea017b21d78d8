# The shim needs Ceph's internal headers and seldom changes, so the Dockerfile compiles it in a stage of its own.
CEPH_SHIM ?= /opt/ceph-shim/session.o
CEPH_PRIVATE_LIBS := /usr/lib/$(shell $(CC) -print-multiarch)/ceph

LDLIBS += $(CEPH_SHIM) $(CEPH_PRIVATE_LIBS)/libceph-common.so.2 -Wl,-rpath,$(CEPH_PRIVATE_LIBS)
$(BUILD)/nvmf_tgt: $(CEPH_SHIM)

$(BUILD)/decoder_fuzz: $(patsubst %,$(BUILD)/direct/%.c.o,decoder_fuzz connection handshake osd_message frame)
	$(CC) $(COMMON_FLAGS) $(LDFLAGS) -o $@ $^ -L$(SPDK_DIR)/build/lib -lspdk_util -lspdk_log $(SYSTEM_LIBS)
