# Builds build/nic_tgt, from the folder above: make -f nic/Makefile nic
include Makefile

PATCHED := $(BUILD)/bdev_nvme
PATCHED_SOURCES := bdev_nvme.c bdev_nvme_rpc.c bdev_mdns_client.c
NIC_OBJECTS := $(patsubst %,$(BUILD)/%.o,$(wildcard nic/*.c))
SHARED_OBJECTS := $(filter-out $(BUILD)/nvmf/%,$(OBJECTS))
NIC_MODULES := event_vhost_blk event_vhost_scsi event_scsi vhost scsi bdev_crypto

nic: $(BUILD)/nic_tgt

$(BUILD)/nic_tgt: $(NIC_OBJECTS) $(SHARED_OBJECTS) $(PATCHED_SOURCES:%=$(PATCHED)/%.o)
	$(CXX) $(COMMON_FLAGS) $(LDFLAGS) -Wl,-z,relro,-z,now,-z,noexecstack -o $@ $^ \
		-Wl,--wrap=spdk_mem_register,--wrap=spdk_mem_unregister \
		-Wl,--no-as-needed $(LDLIBS) -Wl,--as-needed \
		-Wl,--whole-archive,-Bstatic $(NIC_MODULES:%=-lspdk_%) $(SPDK_LIBS) -Wl,--no-whole-archive,-Bdynamic \
		$(SYSTEM_LIBS)

# A copy, so that these patches cost the gateway no rebuild of SPDK.
$(PATCHED)/patched: $(sort $(wildcard nic/patches/*.patch))
	mkdir -p $(PATCHED) && cp $(SPDK_DIR)/module/bdev/nvme/*.[ch] $(PATCHED)
	cat $^ | patch -s -p1 -d $(PATCHED) && touch $@

$(PATCHED)/%.o: $(PATCHED)/patched
	$(CC) $(CPPFLAGS) $(filter-out -Wshadow,$(CFLAGS)) -Wno-pointer-sign -DNDEBUG -c -o $@ $(PATCHED)/$*

.PHONY: nic
-include $(NIC_OBJECTS:.o=.d)
