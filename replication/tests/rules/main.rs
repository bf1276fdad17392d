//! One test for each promise that the API makes. `simulator/` covers their combinations.

mod bad_peers;
mod cluster;
mod failures;
mod flow;
mod membership;
