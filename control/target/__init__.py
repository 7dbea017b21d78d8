"""The SPDK process, and the reconciler that makes it match the stored configuration."""
