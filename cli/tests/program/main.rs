//! Drives the `ferrofuse` CLI as a user would.
//!
//! `FERROFUSE_BACKEND` chooses the backend, as for the library's tests, and `FERROFUSE_PROGRAM` names the
//! executable if it has moved since the build.

mod attention;
mod commands;
mod companions;
mod dual_gemm;
mod epilogues;
mod files;
mod formats;
mod generate;
mod limits;
mod nvfp4;
mod quantize;
mod released_file;
mod shards;
mod support;
mod transposed;
mod warnings;
mod writing;
