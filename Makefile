# Every target builds what it needs: see docs/lab.md. ARGS goes to the program that a target runs.
LAB := deploy/lab
ARCH := amd64
SOC := generic
SANITIZER := address

.PHONY: help demo demo-nic test test-long test-sanitized fuzz lint format bench bench-failover chaos image down python
.PHONY: lock publish test-arm test-c test-cephadm test-compose test-upgrade

help:
	@sed -n 's/^\([a-z-]*\):.*## /make \1\t/p' $(MAKEFILE_LIST) | expand -t 22

demo: python ## Export an image and run verified I/O on it from a Linux guest
	@deploy/demo

demo-nic: python ## Boot a guest from Ceph through the SmartNIC agent, and kill a gateway
	@deploy/demo-nic

test: test-c ## Run the tests
	$(LAB) test -m "not long" $(ARGS)

test-c: python ## Run the C tests that need no lab, and a short fuzz
	$(LAB) tool c-tests spdk/tests/run

test-long: python ## Run the tests that take long
	$(LAB) test -m long $(ARGS)

test-sanitized: python ## Run the data path's tests and a short chaos on 8 reactors; SANITIZER=address or thread
	$(LAB) test -p support.sanitized --sanitizer $(SANITIZER) -m "not long" --ignore=tests/unit \
		-k "test_direct or test_admission or test_chaos or test_buffer_shares" $(ARGS)

fuzz: python ## Fuzz Copy's descriptors, then the direct path's decoders for ten minutes; ARGS are libFuzzer's
	$(LAB) tool c-tests /opt/tests/copy_fuzz -artifact_prefix=/tmp/ -max_total_time=60 $(ARGS)
	$(LAB) tool c-tests /opt/tests/link_fuzz -artifact_prefix=/tmp/ -max_total_time=600 $(ARGS)

lint: python ## Check style, types and compiler warnings
	$(LAB) tool lint deploy/lint
	$(LAB) build target
	$(LAB) tool promtool promtool test rules deploy/alerts/tests.yaml

format: python ## Reformat the sources
	$(LAB) tool lint deploy/lint --fix

lock: python ## Lock the Python dependencies at their newest versions
	$(LAB) tool --online pip deploy/image/lock

bench: python ## Measure the data path beside upstream's
	perf/bench $(ARGS)

bench-failover: python ## Measure failover times
	perf/failover $(ARGS)

chaos: python ## Check data through 200 rounds of faults
	$(LAB) run python3 -P -m chaos $(ARGS)

image: python ## Build the images; ARCH=arm64 [SOC=name] cross-builds them
	deploy/images --arch $(ARCH) --soc $(SOC)

publish: python ## Push multi-arch images to REPOSITORY with TAG
	deploy/images --soc $(SOC) --publish "$${REPOSITORY:?}" "$${TAG:?}"

test-arm: python ## Test the arm64 image, and the amd64 one on an old CPU, under qemu-user
	tests/arm/run $(SOC) $(ARGS)

test-cephadm: python ## Test under real cephadm and systemd, on two hosts
	tests/cephadm/run $(ARGS)

test-compose: python ## Test docker-compose.yaml, and the package as pip installs it
	tests/compose/run

test-upgrade: python ## Upgrade a group and a SmartNIC from the last release, under verified I/O
	$(LAB) test tests/upgrade_scenario.py $(ARGS)

down: python ## Remove the lab
	$(LAB) down

python:
	@command -v python3 >/dev/null || $$(command -v sudo) sh -c 'apt-get update && apt-get install -y python3'
