//! A seeded simulator and a model checker for the replication state machines.
