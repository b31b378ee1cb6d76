//! Queueing on `cust`'s streams.

use std::sync::Arc;

use super::Stream;
use crate::runtime::backend::{RawStream, driver};
use crate::{ArgumentKind, Device, Result};

impl Stream {
    /// Shares a `cust` stream, and keeps it alive. Both libraries' work then runs in the order in which it is
    /// queued. It needs the `cuda` feature.
    ///
    /// Make one `Stream` for it and keep that, as with [`from_raw`](Self::from_raw).
    ///
    /// # Errors
    /// If the stream is not of `device`'s primary context, which is the one that `cust::quick_init` and
    /// `cust::context::Context::new` give.
    pub fn from_cust(device: &Device, stream: Arc<cust::stream::Stream>) -> Result<Self> {
        if !driver::has_stream(&*device.backend, &stream)? {
            let rule = format!("it must be of the primary context of {}", device.name());
            return Err(ArgumentKind::Device.error("stream", "is of another context", rule));
        }
        let mut shared = Self::wrap(device, RawStream(stream.as_inner().expose_provenance()), false);
        Arc::get_mut(&mut shared.0).expect("a new stream has no clones").lender = Some(stream);
        Ok(shared)
    }
}
