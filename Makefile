SHELL := bash
.SHELLFLAGS := -o pipefail -c
export PATH := $(PATH):$(HOME)/.cargo/bin
CARGO_FLAGS := --locked --workspace --all-features
# One package at a time, so that the gateway gets none of the benchmark's features.
BUILD := cargo build --release --locked --all-features
# Tests make network namespaces, so they run as root. Compiling does not.
AS_ROOT := --config 'target."cfg(unix)".runner = ["$(CURDIR)/scripts/as-root.sh"]'

.PHONY: build deb demo test test-alerts test-arm test-bond test-compatibility test-host-changes test-ipsec
.PHONY: test-package test-pci test-releases test-routing test-servers test-upgrades lint fuzz bench

build:
	scripts/install.sh build
	$(BUILD) --package lanegate
	$(BUILD) --package lanegate-bench

deb:
	scripts/install.sh build deb
	$(BUILD) --package lanegate
	scripts/build-deb.sh

demo:
	scripts/install.sh build run
	$(BUILD) --package lanegate
	scripts/as-root.sh scripts/demo.sh

lint:
	scripts/install.sh build test
	cargo fmt --all --check
	rustfmt --check --edition 2024 fuzz/src/*.rs
	cargo clippy $(CARGO_FLAGS) --all-targets -- -D warnings
	cargo clippy --locked --workspace -- -D warnings
	shellcheck --external-sources scripts/*.sh packaging/p* .ci/run
	scripts/lint-c.sh
	flake8 --max-line-length 120 crates
	target/tools/bin/promtool check rules --lint-fatal packaging/monitoring/alerts.yml
	target/tools/bin/promtool test rules packaging/monitoring/alerts-test.yml

# The namespace tests mostly wait, so more of them run at once than there are cores, and the linters run beside them.
# The linters start a moment later, because cargo lets only one command at a time lock the build folder.
# The messages of failed tests are repeated at the very end, where they are not lost among the rest.
test: export RUST_TEST_THREADS ?= $(shell expr $$(nproc) + 4)
test:
	scripts/install.sh build run test
	cargo test $(CARGO_FLAGS) --no-run
	(sleep 5; nice -n 19 $(MAKE) lint) & lint=$$!; \
	cargo test $(CARGO_FLAGS) --no-fail-fast $(AS_ROOT) 2>&1 | tee target/test.log; tests=$$?; \
	wait $$lint; lint=$$?; \
	grep --after-context 12 "^thread .* panicked at" target/test.log; \
	exit $$((tests ? tests : lint))

test-alerts:
	scripts/install.sh build run test
	cargo test $(CARGO_FLAGS) $(AS_ROOT) --test namespaces monitoring::alerts:: -- --ignored

test-arm:
	scripts/test-arm.sh

test-bond:
	scripts/install.sh build
	BOND_SECONDS=60 cargo test $(CARGO_FLAGS) $(AS_ROOT) --test bond -- --nocapture

test-compatibility:
	scripts/install.sh build run test rivals guest
	cargo test $(CARGO_FLAGS) $(AS_ROOT) --test namespaces compatibility -- --ignored

test-host-changes:
	scripts/install.sh build run test
	HOST_CHANGES=200 cargo test $(CARGO_FLAGS) $(AS_ROOT) --test namespaces host::random_changes \
	  -- --nocapture --test-threads 1

test-ipsec:
	scripts/install.sh build run test ipsec guest
	cargo test $(CARGO_FLAGS) $(AS_ROOT) --test namespaces ipsec:: -- --ignored --test-threads 2

test-package: deb
	scripts/install.sh run container
	scripts/as-root.sh scripts/test-package.sh

test-pci:
	scripts/install.sh build run guest
	cargo test $(CARGO_FLAGS) $(AS_ROOT) --test namespaces pci:: -- --ignored --test-threads 1

test-releases:
	scripts/install.sh build run test releases
	cargo test $(CARGO_FLAGS) $(AS_ROOT) --test namespaces releases::old_gateway:: -- --ignored

test-servers:
	scripts/install.sh build run guest guest-6.12
	cargo test $(CARGO_FLAGS) --no-run
	cargo test $(CARGO_FLAGS) $(AS_ROOT) --test namespaces servers:: -- --ignored --test-threads 1

test-routing:
	scripts/install.sh build run test routing
	cargo test $(CARGO_FLAGS) $(AS_ROOT) --test namespaces routing:: -- --ignored --nocapture --test-threads 1

test-upgrades:
	scripts/install.sh build run test routing
	cargo test $(CARGO_FLAGS) $(AS_ROOT) --test namespaces upgrade::under_load:: -- --ignored --nocapture --test-threads 1

fuzz:
	scripts/fuzz.sh

bench: build
	scripts/install.sh run rivals other-tunnels
	scripts/as-root.sh target/release/lanegate-bench
