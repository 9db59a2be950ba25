//! The simulator finds no fault with sound services, and finds one whenever a safeguard is taken
//! out.

mod bank;
mod databases;
mod false_alarms;
mod flaws;
mod plans;
mod seats;
mod sound;
mod unsettled;

use std::time::Duration;

const DAY: Duration = Duration::from_secs(24 * 3600);

/// Declares events that each hold a number.
#[macro_export]
macro_rules! events {
    ($($name:ident = $wire:literal),* $(,)?) => {$(
        #[derive(Clone, Debug, Default, PartialEq, Event, Serialize, Deserialize)]
        #[event($wire)]
        pub struct $name(pub i64);
    )*};
}
