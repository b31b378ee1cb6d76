//! Explains why no warp of a cluster can go on.

use super::cluster::Cluster;
use super::finding::{At, Finding};
use super::warp::{Path, Wait};
use crate::Fault;

impl Cluster<'_> {
    /// The finding for a cluster that has live warps, none of them ready, and nothing in flight.
    pub fn deadlock(&self) -> Box<Finding> {
        let stuck: Vec<(At, Wait)> = (self.warps.iter().enumerate())
            .flat_map(|(warp, state)| state.paths.iter().map(move |path| (warp, path)))
            .filter_map(|(warp, &Path { pc, mask, wait })| Some((At { warp, pc, mask }, wait?)))
            .collect();
        // Lanes that wait for the rest of their warp are only a symptom if those in turn wait for a barrier.
        let partial = |&&(at, wait): &&(At, Wait)| {
            let among_lanes = |wait| matches!(wait, Wait::Lanes(_) | Wait::WarpSync(_));
            let on_mbarrier = |warp: usize| {
                self.warps[warp].paths.iter().any(|path| matches!(path.wait, Some(Wait::Mbarrier(_))))
            };
            match wait {
                Wait::Warpgroup => !self.warpgroup(at.warp).any(on_mbarrier),
                _ => among_lanes(wait) && !on_mbarrier(at.warp),
            }
        };
        let mut finding = match stuck.iter().find(partial) {
            Some(&(at, wait)) => {
                at.fault(Fault::Divergence, format!("it waits for {}", self.awaited(at, wait)))
            }
            None => stuck[0].0.fault(Fault::Deadlock, "every thread that has not exited is waiting"),
        };
        for &(at, wait) in &stuck {
            let lanes =
                if at.mask == u32::MAX { String::new() } else { format!(", lanes {:#010x},", at.mask) };
            let role = format!("{}{lanes} waits for {}, in", self.describe(at.warp), self.awaited(at, wait));
            finding = finding.with(role, at.pc);
        }
        finding
    }

    fn awaited(&self, at: At, wait: Wait) -> String {
        let block = &self.blocks[self.warps[at.warp].block];
        match wait {
            Wait::Lanes(members) | Wait::WarpSync(members) => format!("lanes {:#010x}", members & !at.mask),
            Wait::Mbarrier(index) => self.mbarriers[index].to_string(),
            Wait::Barrier(id) => {
                format!("barrier {id} ({})", block.barriers[id].attendance(block.live_warps))
            }
            Wait::ClusterBarrier => "the cluster's barrier".into(),
            Wait::Warpgroup => "the rest of its warpgroup".into(),
            Wait::Registers => "registers that no warp has given up".into(),
        }
    }
}
