# Builds build/nic_tgt, from the folder above: make -f nic/Makefile nic
include Makefile

PATCHED := $(BUILD)/bdev_nvme
PATCHED_SOURCES := bdev_nvme.c bdev_nvme_rpc.c bdev_mdns_client.c
NIC_OBJECTS := $(patsubst %,$(BUILD)/%.o,$(wildcard nic/*.c))
SHARED_OBJECTS := $(filter-out $(BUILD)/main.c.o $(BUILD)/nvmf/%,$(OBJECTS)) $(BUILD)/nvmf/keyring.c.o
NIC_MODULES := event_vhost_blk event_vhost_scsi event_scsi vhost scsi bdev_crypto

nic: $(BUILD)/nic_tgt

$(BUILD)/nic_tgt: $(NIC_OBJECTS) $(SHARED_OBJECTS) $(PATCHED_SOURCES:%=$(PATCHED)/%.o) $(BUILD)/nvmf.a
	$(CXX) $(COMMON_FLAGS) $(LDFLAGS) -Wl,-z,relro,-z,now,-z,noexecstack -o $@ $^ \
		-Wl,--wrap=spdk_mem_register,--wrap=spdk_mem_unregister \
		-Wl,--no-as-needed $(LDLIBS) -Wl,--as-needed \
		-Wl,--whole-archive,-Bstatic $(NIC_MODULES:%=-lspdk_%) $(SPDK_LIBS) -Wl,--no-whole-archive,-Bdynamic \
		$(SYSTEM_LIBS)

# Of the gateway's other NVMe-oF additions, the card takes only those that the RBD block device calls.
$(BUILD)/nvmf.a: $(filter $(BUILD)/nvmf/%,$(OBJECTS))
	$(AR) rcs $@ $^

# A copy, so that these patches cost the gateway no rebuild of SPDK.
$(PATCHED)/patched: $(sort $(wildcard nic/patches/*.patch))
	mkdir -p $(PATCHED) && cp $(SPDK_DIR)/module/bdev/nvme/*.[ch] $(PATCHED)
	cat $^ | patch -s -p1 -d $(PATCHED) && touch $@

$(PATCHED)/%.o: $(PATCHED)/patched
	$(CC) $(CPPFLAGS) $(filter-out -Wshadow,$(CFLAGS)) -Wno-pointer-sign -DNDEBUG -c -o $@ $(PATCHED)/$*

.PHONY: nic
-include $(NIC_OBJECTS:.o=.d)
