//! What an operator can observe: status, log, metrics and captures.

mod capture;
pub mod metrics;
mod status;
