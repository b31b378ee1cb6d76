//! The checked facts of a QKV projection, and its launches.
//!
//! In general a linear layer writes to the workspace, and a second launch takes the heads from there. With few tokens
//! and the usual options, the GEMM's own epilogue rotates the heads and stores them.

use bytemuck::Zeroable;
use ferrofuse_gpu::abi::Divisor;
use ferrofuse_gpu::abi::gemm::Heads;

use crate::ops::gemm::{self, Epilogue};
use crate::ops::rope::{self, Section};
use crate::ops::{operation, tuning};
use crate::runtime::backend::{DeviceFacts, Launcher};
use crate::runtime::memory::Matrices;
use crate::{DType, Result};

/// A projection of at least one token to at least one head.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Problem {
    /// Its C is contiguous, and has no address yet.
    pub linear: gemm::Problem,
    /// It has all three sections and the slots. The sources' addresses are offsets into that C.
    pub heads: rope::Problem,
}

pub(crate) struct Plan {
    linear: gemm::Plan,
    /// Absent if the GEMM's epilogue does that work.
    heads: Option<rope::Plan>,
    /// Those of the linear layer's result, which follows the GEMM's own workspace.
    projection_bytes: usize,
}

impl Problem {
    /// Both steps, with the linear layer's result at `address`.
    fn through(&self, address: u64) -> (gemm::Problem, rope::Problem) {
        let placed = |section: Section| Section {
            source: Matrices { address: address + section.source.address, ..section.source },
            ..section
        };
        (
            gemm::Problem { c: Matrices { address, ..self.linear.c }, ..self.linear },
            rope::Problem { sections: self.heads.sections.map(|section| section.map(placed)), ..self.heads },
        )
    }

    /// The whole problem as one GEMM. Its epilogue has no norm of the heads and no FP8 cache, and rotates all of a head
    /// or none of it.
    fn fused(&self) -> Option<gemm::Problem> {
        let rope::Problem { dtype, head_dim, sections, angles, slots, status, .. } = self.heads;
        let ([q, k, v], slots) = ([sections[0]?, sections[1]?, sections[2]?], slots?);
        if q.norm.or(k.norm).is_some()
            || k.destination.scales().is_some()
            || angles.is_some_and(|angles| 2 * angles.pairs != head_dim)
        {
            return None;
        }
        let [(q_rows, _), (k_page, k_stride), (v_page, v_stride)] =
            [q, k, v].map(|it| it.destination.to_abi(dtype));
        let heads = Heads {
            q: q_rows,
            caches: [k_page, v_page],
            page_strides: [k_stride, v_stride],
            angles: angles
                .map_or(Zeroable::zeroed(), |angles| angles.tables.map(|table| table.to_abi(DType::F32))),
            positions: angles.map_or(0, |angles| angles.positions),
            slots: slots.address,
            status: status.unwrap_or(0),
            position_count: angles.map_or(0, |angles| angles.rows),
            slot_count: slots.count,
            page_size: Divisor::new(slots.page_size),
            head_dim: Divisor::new(head_dim),
            q_heads: q.heads,
            kv_heads: k.heads,
        };
        let distance = if angles.is_some_and(|angles| angles.interleaved) { 1 } else { head_dim / 2 };
        Some(gemm::Problem { epilogue: Epilogue::Heads { heads, distance }, ..self.linear })
    }
}

impl operation::Problem for Problem {
    type Plan = Plan;

    fn plan(&self, device: &DeviceFacts) -> Result<Plan> {
        if let Some(fused) =
            self.fused().filter(|fused| tuning::allows("fuse_qkv", 1) && fused.streams(device))
        {
            return Ok(Plan { linear: fused.plan(device)?, heads: None, projection_bytes: 0 });
        }
        // The workspace is aligned as address 0 is, and a plan depends on nothing else of an address.
        let (linear, heads) = self.through(0);
        Ok(Plan {
            linear: linear.plan(device)?,
            heads: Some(heads.plan(device)?),
            projection_bytes: linear.m as usize * linear.n as usize * linear.c_dtype.bytes(),
        })
    }

    fn summary(plan: &Plan) -> crate::Plan {
        let heads = plan.heads.as_ref().map_or(crate::Plan::EMPTY, rope::Problem::summary);
        gemm::Problem::summary(&plan.linear).with_more_workspace(plan.projection_bytes).followed_by(heads)
    }

    unsafe fn launch(&self, plan: &Plan, workspace: u64, launcher: &Launcher<'_>) -> Result<()> {
        let Some(heads_plan) = &plan.heads else {
            let fused = self.fused().expect("it was planned as one launch");
            // SAFETY: the caller's promise.
            return unsafe { fused.launch(&plan.linear, workspace, launcher) };
        };
        let (linear, heads) = self.through(workspace + gemm::Problem::summary(&plan.linear).workspace_end());
        // SAFETY: the caller's promise, and the summary has room for the projection after the GEMM's own workspace.
        unsafe {
            linear.launch(&plan.linear, workspace, launcher)?;
            heads.launch(heads_plan, 0, launcher)
        }
    }
}
