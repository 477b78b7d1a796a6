"""The products that Spikeline is compared with, each at its best settings."""
