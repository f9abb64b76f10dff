//! What an operator can observe: status, log, metrics and captures.

mod alerts;
mod capture;
mod losses;
pub mod metrics;
mod output;
mod peers;
mod probe;
mod status;
