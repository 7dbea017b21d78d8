"""The SmartNIC agent: volumes, their paths and their front ends. See docs/smartnic.md."""
