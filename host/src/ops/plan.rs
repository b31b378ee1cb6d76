//! The summary of how a call runs, and how the summaries of a composed operation's steps are joined.

use std::fmt;

use crate::Kernel;

/// Launch code gets its workspace at a multiple of this.
pub(super) const WORKSPACE_ALIGN: usize = 256;

/// The most kernels that one call launches.
const MAX_LAUNCHES: usize = 16;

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

    /// The plan that launches those of `kernels` that are present, in order, with no tile, splits or workspace.
    /// Its main kernel is the last.
    pub(crate) fn launching<const N: usize>(kernels: [Option<&'static Kernel>; N]) -> Self {
        const { assert!(N <= MAX_LAUNCHES) };
        let main = kernels.into_iter().flatten().next_back();
        Self { kernels: listed(kernels.into_iter().flatten()), main, ..Self::EMPTY }
    }

    /// The offset of the first aligned byte after this plan's own workspace.
    pub(crate) fn workspace_end(&self) -> u64 {
        self.workspace.checked_next_multiple_of(WORKSPACE_ALIGN).unwrap_or(usize::MAX) as u64
    }

    /// This plan with `bytes` more workspace, which begin at [`workspace_end`](Self::workspace_end).
    pub(crate) fn with_more_workspace(self, bytes: usize) -> Self {
        if bytes == 0 {
            return self;
        }
        Self { workspace: (self.workspace_end() as usize).saturating_add(bytes), ..self }
    }

    /// This plan with the launches of `later` after its own. The main kernel, tile and splits stay this plan's.
    /// The workspace of `later` begins at this plan's [`workspace_end`](Self::workspace_end).
    pub(crate) fn followed_by(self, later: Self) -> Self {
        let kernels = listed(self.kernels().chain(later.kernels()));
        Self { kernels, main: self.main.or(later.main), ..self }.with_more_workspace(later.workspace)
    }

    /// The kernel that does most of the work, unless the output is empty and nothing runs.
    pub fn kernel(&self) -> Option<&'static Kernel> {
        self.main
    }

    /// Every kernel that the call launches, in order.
    pub fn kernels(&self) -> impl Iterator<Item = &'static Kernel> + use<> {
        self.kernels.into_iter().flatten()
    }

    /// What a CTA works on at a time: rows and columns of the output, or for attention, query rows and keys.
    pub fn tile(&self) -> [usize; 2] {
        self.tile.map(|side| side as usize)
    }

    /// The most splits of the reduction over K, or over the keys. 1 is a single pass.
    pub fn splits(&self) -> usize {
        self.splits as usize
    }

    /// The workspace that `run_with` needs, at any alignment and with any contents.
    pub fn workspace_bytes(&self) -> usize {
        if self.workspace == 0 { 0 } else { self.workspace.saturating_add(WORKSPACE_ALIGN) }
    }
}

fn listed(mut kernels: impl Iterator<Item = &'static Kernel>) -> [Option<&'static Kernel>; MAX_LAUNCHES] {
    let list = std::array::from_fn(|_| kernels.next());
    assert!(kernels.next().is_none(), "an operation launches at most {MAX_LAUNCHES} kernels");
    list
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn joined_plans_keep_their_order_and_get_disjoint_workspaces() {
        let [a, b, c, d] = [0, 1, 2, 3].map(|row| crate::kernels().nth(row));
        let main = Plan { splits: 3, workspace: 300, ..Plan::launching([a, None, b]) };
        let (second, last) = (Plan { workspace: 10, ..Plan::launching([c]) }, Plan::launching([d]));
        let all = main.followed_by(second).followed_by(last).followed_by(Plan::EMPTY);
        assert_eq!(
            Vec::from_iter(all.kernels().map(Kernel::name)),
            [a, b, c, d].map(|it| it.unwrap().name())
        );
        assert_eq!((all.kernel().map(Kernel::name), all.splits()), (b.map(Kernel::name), 3));
        assert_eq!((main.workspace_end(), all.workspace), (512, 522));
    }
}
