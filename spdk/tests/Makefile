# The tests that need no lab. From the folder above: make -f tests/Makefile SANITIZE=address,undefined unit-tests
include Makefile

objects = $(patsubst %,$(BUILD)/%.c.o,$(1))
WIRE := $(call objects,$(basename $(wildcard msgr/*.c osd/*.c)) util/reason tests/fake_osd tests/fake_session)
TEST_LIBS := -L$(SPDK_DIR)/build/lib -lspdk_json -lspdk_util -lspdk_log $(SYSTEM_LIBS)
UNIT_TESTS := $(patsubst tests/%.c,$(BUILD)/%,$(wildcard tests/*_test.c))

unit-tests: $(UNIT_TESTS)

$(BUILD)/order_test: $(call objects,bdev/order)
$(BUILD)/admission_test: $(call objects,bdev/admission bdev/order bdev/limits bdev/room util/reason)
$(BUILD)/admission_test: LDFLAGS += -Wl,--wrap=clock_gettime
$(BUILD)/gate_test: $(call objects,direct/gate)
$(BUILD)/cache_test: $(call objects,direct/cache)
$(BUILD)/object_table_test: $(call objects,direct/object_table)
$(BUILD)/shares_test: $(call objects,util/shares)
$(BUILD)/codec_test $(BUILD)/queue_test: $(WIRE)
$(BUILD)/loans_test: $(call objects,msgr/loans)
$(BUILD)/loans_test $(BUILD)/queue_test: LDFLAGS += -Wl,--wrap=recvmsg
$(UNIT_TESTS): $(BUILD)/%: $(BUILD)/tests/%.c.o
	$(CC) $(COMMON_FLAGS) $(LDFLAGS) -o $@ $^ -lcmocka $(TEST_LIBS)

# With CC=clang SANITIZE=address,undefined,fuzzer-no-link.
$(BUILD)/link_fuzz: $(WIRE)
$(BUILD)/copy_fuzz: $(call objects,nvmf/copy_descriptors)
$(BUILD)/link_fuzz $(BUILD)/copy_fuzz: $(BUILD)/%: $(BUILD)/tests/%.c.o
	$(CC) $(COMMON_FLAGS) $(LDFLAGS) -fsanitize=fuzzer -o $@ $^ $(TEST_LIBS)

# What a sanitized target needs besides.
ifeq ($(SANITIZE),thread)
HELPER := $(call objects,tests/thread_sanitizer)
$(BUILD)/nvmf_tgt: LDFLAGS += $(patsubst %,-Xlinker --wrap=spdk_%,ring_enqueue ring_dequeue mempool_put mempool_get free zmalloc)
else
HELPER := $(call objects,tests/leak_check)
endif
$(BUILD)/nvmf_tgt: $(HELPER)
$(BUILD)/nvmf_tgt: LDFLAGS += $(HELPER)

.PHONY: unit-tests
-include $(wildcard $(BUILD)/tests/*.d)
