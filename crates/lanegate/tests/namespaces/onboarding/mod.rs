//! A new user's first steps: `init`, `peer add` and the how-to pages.

mod how_to;
pub mod peers;
