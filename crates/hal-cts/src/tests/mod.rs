//! The tests, one file for each topic.

use crate::context::{Cx, Outcome};
use crate::recording::Style;

pub(crate) struct Test {
    pub(crate) name: &'static str,
    pub(crate) styles: &'static [Style],
    pub(crate) run: fn(&Cx) -> Outcome,
}

/// Lists a file's tests: those to run `once`, and those to run in `each_style` of recording.
macro_rules! tests {
    (once: [$($once:ident),* $(,)?], each_style: [$($styled:ident),* $(,)?] $(,)?) => {
        pub(super) const TESTS: &[super::Test] = &[
            $(super::Test {
                name: stringify!($once),
                styles: &[super::Style::DirectOneShot],
                run: $once,
            },)*
            $(super::Test { name: stringify!($styled), styles: super::Style::ALL, run: $styled },)*
        ];
    };
}

mod alloca;
mod arrays;
mod bounded;
mod collective;
mod composition;
mod conflicts;
mod control;
mod cooperative;
mod differential;
mod dispatch;
mod driver;
mod executable;
mod failure;
mod growable;
mod host;
mod indirect;
mod launch;
mod lifetime;
mod memory;
mod operating;
mod order;
mod queues;
mod reach;
mod refusal;
mod semaphore;
mod sharing;
mod soak;
mod streaming;
mod submission;
mod transfer;
mod variables;

/// Simplest first, so that the first failure is the most telling.
pub(crate) const TOPICS: &[(&str, &[Test])] = &[
    ("driver", driver::TESTS),
    ("memory", memory::TESTS),
    ("semaphore", semaphore::TESTS),
    ("transfer", transfer::TESTS),
    ("executable", executable::TESTS),
    ("dispatch", dispatch::TESTS),
    ("order", order::TESTS),
    ("indirect", indirect::TESTS),
    ("variables", variables::TESTS),
    ("arrays", arrays::TESTS),
    ("launch", launch::TESTS),
    ("reach", reach::TESTS),
    ("composition", composition::TESTS),
    ("control", control::TESTS),
    ("cooperative", cooperative::TESTS),
    ("submission", submission::TESTS),
    ("host", host::TESTS),
    ("streaming", streaming::TESTS),
    ("conflicts", conflicts::TESTS),
    ("queues", queues::TESTS),
    ("alloca", alloca::TESTS),
    ("growable", growable::TESTS),
    ("sharing", sharing::TESTS),
    ("failure", failure::TESTS),
    ("operating", operating::TESTS),
    ("refusal", refusal::TESTS),
    ("lifetime", lifetime::TESTS),
    ("bounded", bounded::TESTS),
    ("collective", collective::TESTS),
    ("differential", differential::TESTS),
    ("soak", soak::TESTS),
];
