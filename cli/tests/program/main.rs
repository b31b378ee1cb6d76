//! Drives the `ferrofuse` program as a user would.
//!
//! `FERROFUSE_BACKEND` chooses the backend, as for the library's suite, and `FERROFUSE_PROGRAM` names the
//! program if it has moved since the build.

mod attention;
mod commands;
mod dual_gemm;
mod files;
mod nvfp4;
mod released_file;
mod support;
