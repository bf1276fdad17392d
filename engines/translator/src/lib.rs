//! Runs the guest by editing its object code, and counts in software.
