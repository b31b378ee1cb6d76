//! The simulator itself: it agrees with the GPU, and it catches faults.

mod overlap;
mod planted;
mod probes;
mod schedules;

use ferrofuse_tests::Suite;

pub fn register(suite: &mut Suite) {
    overlap::register(suite);
    planted::register(suite);
    probes::register(suite);
    schedules::register(suite);
}
