//! The decoder and the tokenizer against transformers, on the fixtures that `scripts/test-models` makes, and the
//! decoder against itself.

mod config;
mod decoder;
mod fixtures;
#[cfg(feature = "text")]
mod text;
mod transformers;

use std::process::ExitCode;

use ferrofuse_tests::Suite;

fn main() -> ExitCode {
    Suite::main(|suite| {
        transformers::register(suite);
        #[cfg(feature = "text")]
        text::register(suite);
        config::register(suite);
        decoder::register(suite);
    })
}
