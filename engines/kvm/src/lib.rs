//! Runs the guest on KVM, and ends epochs with the PMU.
