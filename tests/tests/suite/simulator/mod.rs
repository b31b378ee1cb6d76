//! The simulator itself: it agrees with the card, and it catches faults.

mod planted;
mod probes;
mod schedules;

use ferrofuse_tests::Suite;

pub fn register(suite: &mut Suite) {
    planted::register(suite);
    probes::register(suite);
    schedules::register(suite);
}
