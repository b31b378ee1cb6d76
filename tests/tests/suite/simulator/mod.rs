//! The simulator itself: it agrees with the card, and it catches faults.

mod probes;

use ferrofuse_tests::Suite;

pub fn register(suite: &mut Suite) {
    probes::register(suite);
}
