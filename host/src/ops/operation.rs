//! The path that every operation takes: check, plan, load, order, launch.

use std::fmt;

use super::plan::WORKSPACE_ALIGN;
use crate::runtime::backend::Launcher;
use crate::runtime::device::DeviceFacts;
use crate::runtime::memory::{Arguments, Region};
use crate::{Device, Error, Plan, Result, Stream, ViewMut};

/// What every operation can do, for callers that are generic over them or hold a `dyn Operation`.
///
/// Each operation has the same three methods itself, so ordinary calls need no import. The trait is sealed.
///
/// ```
/// use ferrofuse::{Buffer, Dequantize, Device, Nvfp4, Operation, SimulatorOptions, Stream};
///
/// fn run_logged(mut call: impl Operation, stream: &Stream) -> ferrofuse::Result<()> {
///     println!("{:?}", call.plan(stream.device())?);
///     call.run(stream)
/// }
///
/// let stream = Device::simulator(SimulatorOptions::new()).stream()?;
/// let (values, scales) = (Buffer::zeros(&stream, &[1, 8])?, Buffer::zeros(&stream, &[1, 1])?);
/// let mut out = Buffer::<f32>::zeros(&stream, &[1, 16])?;
/// run_logged(Dequantize::new(Nvfp4::new(&values, &scales), &mut out), &stream)?;
/// # Ok::<(), ferrofuse::Error>(())
/// ```
pub trait Operation: sealed::Sealed + fmt::Debug {
    /// Checks the arguments, and says how the call would run on `device`. It queues and loads nothing.
    fn plan(&self, device: &Device) -> Result<Plan>;

    /// Queues the call on `stream`. Any workspace is the stream's own, and grows on demand.
    fn run(&mut self, stream: &Stream) -> Result<()>;

    /// Queues the call on `stream`, with a contiguous workspace of at least [`Plan::workspace_bytes`].
    fn run_with(&mut self, stream: &Stream, workspace: ViewMut<'_, u8>) -> Result<()>;
}

impl Device {
    /// The largest [`Plan::workspace_bytes`] of the calls that `call` describes, one for each of `shapes`.
    ///
    /// A smaller problem may be split more, and so need more workspace than a larger one. So this plans every
    /// call, and a workspace of this size serves each of them. Describe them with
    /// [placeholders](crate::View::placeholder), which plan as contiguous buffers do.
    ///
    /// ```
    /// use ferrofuse::{Device, DualGemm, SimulatorOptions, View, ViewMut, bf16};
    ///
    /// let device = Device::simulator(SimulatorOptions::new().sm_count(132));
    /// let weights = View::<bf16>::placeholder(&[1024, 4096])?;
    /// let bytes = device.largest_workspace(1..=512, |m| {
    ///     let (a, c) = (View::<bf16>::placeholder(&[m, 4096])?, ViewMut::<bf16>::placeholder(&[m, 1024])?);
    ///     Ok(DualGemm::new(a, weights, weights, c))
    /// })?;
    /// println!("any batch of up to 512 rows runs with {bytes} bytes");
    /// # Ok::<(), ferrofuse::Error>(())
    /// ```
    ///
    /// # Errors
    /// The first error of `call`, or of a call's plan.
    pub fn largest_workspace<S, O: Operation>(
        &self,
        shapes: impl IntoIterator<Item = S>,
        mut call: impl FnMut(S) -> Result<O>,
    ) -> Result<usize> {
        shapes
            .into_iter()
            .try_fold(0, |largest, shape| Ok(call(shape)?.plan(self)?.workspace_bytes().max(largest)))
    }
}

pub(crate) mod sealed {
    pub trait Sealed {}
}

/// A call as the user made it.
pub(crate) trait Call {
    type Problem: Problem;

    /// All the memory that the call reads or writes.
    fn arguments(&self) -> Arguments<'_>;

    /// Checks shapes, types, strides and options. There is no problem to solve if the output is empty.
    fn check(&self) -> Result<Option<Self::Problem>>;
}

/// The checked, plain facts of a call.
pub(crate) trait Problem {
    type Plan;

    fn plan(&self, device: &DeviceFacts) -> Result<Self::Plan>;

    fn summary(plan: &Self::Plan) -> Plan;

    /// # Safety
    /// `plan` is this problem's, for the launcher's device. The problem's memory, and the summary's `workspace`
    /// bytes at `workspace`, are valid and free of conflicting work until the kernels have run.
    unsafe fn launch(&self, plan: &Self::Plan, workspace: u64, launcher: &Launcher<'_>) -> Result<()>;
}

/// An optional step of a composed operation. When it is absent, it plans and launches nothing.
impl<P: Problem> Problem for Option<P> {
    type Plan = Option<P::Plan>;

    fn plan(&self, device: &DeviceFacts) -> Result<Self::Plan> {
        self.as_ref().map(|problem| problem.plan(device)).transpose()
    }

    fn summary(plan: &Self::Plan) -> Plan {
        plan.as_ref().map_or(Plan::EMPTY, P::summary)
    }

    unsafe fn launch(&self, plan: &Self::Plan, workspace: u64, launcher: &Launcher<'_>) -> Result<()> {
        match (self, plan) {
            // SAFETY: the caller's promise.
            (Some(problem), Some(plan)) => unsafe { problem.launch(plan, workspace, launcher) },
            _ => Ok(()),
        }
    }
}

pub(crate) fn plan<C: Call>(call: &C, device: &Device) -> Result<Plan> {
    let problem = call.check()?;
    call.arguments().check_overlap()?;
    problem.map_or(Ok(Plan::EMPTY), |problem| Ok(C::Problem::summary(&problem.plan(&device.facts)?)))
}

/// Queues `call`, with the stream's own workspace unless it is given one.
pub(crate) fn run<C: Call>(call: &C, stream: &Stream, workspace: Option<ViewMut<'_, u8>>) -> Result<()> {
    let device = stream.device();
    let problem = call.check()?;
    let given = workspace.as_ref().map(|workspace| workspace.region.output("workspace"));
    let mut arguments = call.arguments();
    arguments.add(&[given]);
    arguments.check(device)?;
    if let Some(given) = given.filter(|given| !given.layout.is_contiguous()) {
        return Err(given.bad_strides("it must be contiguous"));
    }
    let Some(problem) = problem else { return Ok(()) };

    let plan = problem.plan(&device.facts)?;
    let summary = C::Problem::summary(&plan);
    let needed = summary.workspace_bytes();
    if let Some(given) = given.map(|given| given.layout.len()).filter(|&given| given < needed) {
        return Err(Error::WorkspaceTooSmall { needed, given });
    }
    // A kernel that fails to load must not leave the ones before it queued.
    summary.kernels().try_for_each(|kernel| device.backend.load(kernel))?;

    let launch = |arguments: &Arguments<'_>, workspace: Option<&Region<'_>>| {
        let address =
            workspace.map_or(0, |workspace| workspace.address.next_multiple_of(WORKSPACE_ALIGN as u64));
        device.backend.set_row_offsets(arguments.row_offsets());
        // SAFETY: the problem describes the call's views, which are on this device and do not overlap.
        // `enqueue_call` has ordered those that are owned, and `from_raw`'s caller answers for the others. The
        // workspace has room for the plan's bytes after alignment.
        let queued =
            stream.enqueue_call(arguments, |launcher| unsafe { problem.launch(&plan, address, launcher) });
        device.backend.set_row_offsets(None);
        queued
    };
    if needed == 0 || given.is_some() {
        return launch(&arguments, given.filter(|_| needed > 0).map(|given| given.region));
    }
    stream.with_scratch(needed, |scratch| {
        let mut arguments = arguments;
        arguments.add(&[Some(scratch.region.output("workspace"))]);
        launch(&arguments, Some(&scratch.region))
    })
}

/// Gives a [`Call`] the three public methods that every operation has, and makes it an [`Operation`].
macro_rules! operation_methods {
    ($call:ident) => {
        impl $call<'_> {
            /// Checks the arguments, and says how the call would run on `device`. It queues and loads nothing, and
            /// takes [placeholder](crate::View::placeholder) views.
            pub fn plan(&self, device: &$crate::Device) -> $crate::Result<$crate::Plan> {
                $crate::ops::operation::plan(self, device)
            }

            /// Queues the call on `stream`.
            ///
            /// If it needs workspace, it uses one that the stream keeps. When that has to grow, the call waits
            /// for the stream and allocates; [`run_with`](Self::run_with) never does.
            pub fn run(&mut self, stream: &$crate::Stream) -> $crate::Result<()> {
                $crate::ops::operation::run(self, stream, None)
            }

            /// Queues the call on `stream`, with a contiguous workspace of at least
            /// [`Plan::workspace_bytes`](crate::Plan::workspace_bytes). It never allocates, and loads its kernels
            /// on first use. It waits only while another library captures `stream`, and then only for a buffer
            /// that was last used on another stream.
            pub fn run_with<'w>(
                &mut self,
                stream: &$crate::Stream,
                workspace: impl Into<$crate::ViewMut<'w, u8>>,
            ) -> $crate::Result<()> {
                $crate::ops::operation::run(self, stream, Some(workspace.into()))
            }
        }

        impl $crate::ops::operation::sealed::Sealed for $call<'_> {}

        impl $crate::Operation for $call<'_> {
            fn plan(&self, device: &$crate::Device) -> $crate::Result<$crate::Plan> {
                $call::plan(self, device)
            }

            fn run(&mut self, stream: &$crate::Stream) -> $crate::Result<()> {
                $call::run(self, stream)
            }

            fn run_with(
                &mut self,
                stream: &$crate::Stream,
                workspace: $crate::ViewMut<'_, u8>,
            ) -> $crate::Result<()> {
                $call::run_with(self, stream, workspace)
            }
        }
    };
}
pub(crate) use operation_methods;
