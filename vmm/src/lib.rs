//! Runs a machine as a replica.
