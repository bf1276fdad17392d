//! Tests through the real binary. `docs/testing.md` says how to run them.

mod harness;

mod bad_input;
mod divergence;
mod joining;
mod linux;
mod membership;
mod mirror;
mod modes;
mod takeover;
