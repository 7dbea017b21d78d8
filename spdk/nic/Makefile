# Builds build/nic_tgt, from the folder above: make -f nic/Makefile nic
include Makefile

PATCHED := $(BUILD)/patched
PATCHED_SOURCES := bdev_nvme.c bdev_nvme_rpc.c bdev_mdns_client.c vhost_blk.c vfio_user.c
# SPDK's libraries without those files.
TRIMMED := $(PATCHED)/vhost.a $(PATCHED)/nvmf.a
NIC_OBJECTS := $(patsubst %,$(BUILD)/%.o,$(wildcard nic/*.c))
SHARED_OBJECTS := $(filter-out $(BUILD)/nvmf/%,$(OBJECTS))
NIC_MODULES := event_vhost_blk event_vhost_scsi event_scsi scsi bdev_crypto

nic: $(BUILD)/nic_tgt

$(BUILD)/nic_tgt: $(NIC_OBJECTS) $(SHARED_OBJECTS) $(PATCHED_SOURCES:%=$(PATCHED)/%.o) $(TRIMMED)
	$(CXX) $(COMMON_FLAGS) $(LDFLAGS) -Wl,-z,relro,-z,now,-z,noexecstack -o $@ $(filter %.o,$^) \
		-Wl,--wrap=spdk_mem_register,--wrap=spdk_mem_unregister \
		-Wl,--no-as-needed $(LDLIBS) -Wl,--as-needed \
		-Wl,--whole-archive,-Bstatic $(TRIMMED) $(NIC_MODULES:%=-lspdk_%) $(filter-out -lspdk_nvmf,$(SPDK_LIBS)) \
		-Wl,--no-whole-archive,-Bdynamic $(SYSTEM_LIBS)

# A copy, so that these patches cost the gateway no rebuild of SPDK.
$(PATCHED)/patched: $(sort $(wildcard nic/patches/*.patch))
	mkdir -p $(PATCHED) && cp $(SPDK_DIR)/module/bdev/nvme/*.[ch] $(PATCHED)
	cp $(SPDK_DIR)/lib/vhost/*.[ch] $(SPDK_DIR)/lib/nvmf/*.[ch] $(PATCHED)
	cat $^ | patch -s -p1 -d $(PATCHED) && touch $@

$(PATCHED)/vhost_blk.c.o: CPPFLAGS += -DALLOW_EXPERIMENTAL_API
$(PATCHED)/vfio_user.c.o: CPPFLAGS += -isystem $(SPDK_DIR)/build/libvfio-user/usr/local/include
$(PATCHED)/%.o: $(PATCHED)/patched
	$(CC) $(CPPFLAGS) $(filter-out -Wshadow -Werror,$(CFLAGS)) -Wno-pointer-sign -DNDEBUG -c -o $@ $(PATCHED)/$*

$(TRIMMED): $(PATCHED)/%.a: $(SPDK_DIR)/build/lib/libspdk_%.a $(PATCHED)/patched
	cp $< $@ && $(AR) d $@ $(PATCHED_SOURCES:.c=.o)

.PHONY: nic
-include $(NIC_OBJECTS:.o=.d)
