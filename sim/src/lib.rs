//! Runs PTX on a CPU.
