//! Whether a peer may connect at a given time, by its `Disabled` and `Expires`.

use std::fmt::{self, Display};
use std::str::FromStr;

use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::Offset;
use serde::{Deserialize, Serialize};

use super::problem::complaint;
use super::values::Parsed;

const DATE_LEN: usize = "2027-01-08".len();

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Expiry {
    /// The first moment at which the peer may not connect.
    pub at: Timestamp,
    /// Set if only a date was given, so that it is printed the same way.
    date: Option<Date>,
}

impl FromStr for Expiry {
    type Err = String;

    fn from_str(text: &str) -> Parsed<Self> {
        let parse = || {
            let date: Date = text.get(..DATE_LEN)?.parse().ok().filter(|it: &Date| it.year() >= 1970)?;
            if text.len() == DATE_LEN {
                // People write 9999-12-31 for "never", whose end is beyond the last timestamp.
                let end = date.tomorrow().and_then(|next| Offset::UTC.to_timestamp(next.into()));
                return Some(Self { at: end.unwrap_or(Timestamp::MAX), date: Some(date) });
            }
            let second = text.parse::<Timestamp>().ok()?.as_second().max(0);
            Some(Self { at: Timestamp::from_second(second).ok()?, date: None })
        };
        let advice = "write a date like 2027-01-08, or a time with its offset, like 2027-01-08T17:00:00Z";
        parse().ok_or_else(|| complaint(text, &format!("is no end date; {advice}")))
    }
}

impl Display for Expiry {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.date.map_or_else(|| self.at.to_string(), |date| date.to_string()).fmt(out)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PeerState {
    #[default]
    Enabled,
    Disabled,
    Expired,
}

impl PeerState {
    pub fn of(is_disabled: bool, expires: Option<Expiry>, now: Timestamp) -> Self {
        match expires {
            _ if is_disabled => Self::Disabled,
            Some(expiry) if expiry.at <= now => Self::Expired,
            _ => Self::Enabled,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Enabled => "enabled",
            Self::Disabled => "disabled",
            Self::Expired => "expired",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_date_lasts_to_its_end_and_a_time_needs_its_offset() {
        for (text, at, printed) in [
            ("2027-01-08", "2027-01-09T00:00:00Z", "2027-01-08"),
            ("2028-02-29T17:00:00Z", "2028-02-29T17:00:00Z", "2028-02-29T17:00:00Z"),
            ("2027-01-08 18:00:00.9+01:00", "2027-01-08T17:00:00Z", "2027-01-08T17:00:00Z"),
        ] {
            let expiry: Expiry = text.parse().unwrap();
            assert_eq!([expiry.at.to_string(), expiry.to_string()], [at, printed]);
            let state = |now| PeerState::of(false, Some(expiry), now);
            let just_before = expiry.at - jiff::SignedDuration::from_nanos(1);
            assert_eq!([just_before, expiry.at].map(state), [PeerState::Enabled, PeerState::Expired]);
        }
        for text in
            ["", "friday", "2027-02-29", "2027-01-08T17:00:00", "08.01.2027", "20270108", "2027-01-0é"]
        {
            assert!(text.parse::<Expiry>().is_err(), "{text}");
        }
    }
}
