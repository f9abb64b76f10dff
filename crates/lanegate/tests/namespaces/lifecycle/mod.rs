//! How a gateway starts, reloads, restarts, fails over and ends, and with which privileges.

mod failed_reload;
mod failover;
mod other_users;
mod privileges;
mod process_contract;
mod reload;
mod restart;
mod restart_safely;
mod saved_peers;
