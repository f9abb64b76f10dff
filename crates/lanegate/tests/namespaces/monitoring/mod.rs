//! What an operator can observe: status, log, metrics and captures.

mod capture;
mod metrics;
mod status;
