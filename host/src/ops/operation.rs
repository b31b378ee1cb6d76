//! The path that every operation takes: check, plan, load, order, launch.

use std::fmt;

use crate::runtime::backend::Launcher;
use crate::runtime::device::DeviceFacts;
use crate::runtime::memory::{Arguments, Region};
use crate::{Device, Error, Kernel, Result, Stream, ViewMut};

/// Launch code gets its workspace at a multiple of this.
const WORKSPACE_ALIGN: usize = 256;

/// The most kernels that one call launches.
const MAX_LAUNCHES: usize = 4;

/// How a call would run on a device. Getting one shows that the call is supported.
///
/// The choice follows from shapes, strides, alignment, options and the device alone, and may change between
/// releases.
///
/// ```
/// use ferrofuse::{Attention, Device, SimulatorOptions, View, ViewMut, bf16};
///
/// let device = Device::simulator(SimulatorOptions::new());
/// let q = View::<bf16>::placeholder(&[1, 1, 32, 128])?;
/// let kv = View::<bf16>::placeholder(&[1, 8192, 8, 128])?;
/// let plan = Attention::new(q, kv, kv, ViewMut::placeholder(q.shape())?).plan(&device)?;
/// println!("{:?} in {} splits, with {} bytes of workspace", plan.kernel(), plan.splits(), plan.workspace_bytes());
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct Plan {
    /// In launch order.
    pub(crate) kernels: [Option<&'static Kernel>; MAX_LAUNCHES],
    /// The one among them that does most of the work.
    pub(crate) main: Option<&'static Kernel>,
    pub(crate) tile: [u32; 2],
    pub(crate) splits: u32,
    /// The bytes that the kernels use, from an aligned address.
    pub(crate) workspace: usize,
}

impl Plan {
    /// The plan of a call with no output.
    pub(crate) const EMPTY: Self =
        Self { kernels: [None; MAX_LAUNCHES], main: None, tile: [0, 0], splits: 1, workspace: 0 };

    /// The kernel that does most of the work, unless the output is empty and nothing runs.
    pub fn kernel(&self) -> Option<&'static Kernel> {
        self.main
    }

    /// Every kernel that the call launches, in order.
    pub fn kernels(&self) -> impl Iterator<Item = &'static Kernel> + use<> {
        self.kernels.into_iter().flatten()
    }

    /// What a block works on at a time: rows and columns of the output, or for attention, query rows and keys.
    pub fn tile(&self) -> [usize; 2] {
        self.tile.map(|side| side as usize)
    }

    /// The most parts into which a sum over K, or over the keys, is cut. 1 is a single pass.
    pub fn splits(&self) -> usize {
        self.splits as usize
    }

    /// The workspace that `run_with` needs, at any alignment and with any contents.
    pub fn workspace_bytes(&self) -> usize {
        if self.workspace == 0 { 0 } else { self.workspace.saturating_add(WORKSPACE_ALIGN) }
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plan")
            .field("kernels", &Vec::from_iter(self.kernels()))
            .field("tile", &self.tile)
            .field("splits", &self.splits)
            .field("workspace_bytes", &self.workspace_bytes())
            .finish()
    }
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
        // SAFETY: the problem describes the call's views, which are on this device and do not overlap.
        // `enqueue` has ordered those that are owned, and `from_raw`'s caller answers for the others. The
        // workspace has room for the plan's bytes after alignment.
        stream.enqueue(arguments.uses(), |launcher| unsafe { problem.launch(&plan, address, launcher) })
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

/// Gives a [`Call`] the three public methods that every operation has.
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
            /// [`Plan::workspace_bytes`](crate::Plan::workspace_bytes). It never allocates or synchronises, and
            /// loads its kernels on first use.
            pub fn run_with<'w>(
                &mut self,
                stream: &$crate::Stream,
                workspace: impl Into<$crate::ViewMut<'w, u8>>,
            ) -> $crate::Result<()> {
                $crate::ops::operation::run(self, stream, Some(workspace.into()))
            }
        }
    };
}
pub(crate) use operation_methods;
