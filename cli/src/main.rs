//! The `ferrofuse` program.

fn main() {}
