//! Tiled copies at the edge of a tensor.

use ferrofuse_sim::{Chip, Launch, Module, Options, Swizzle, TensorMap};

/// Seen on an H200: in rows of 76 halves, a box stored at column 64 also overwrites columns 76 to 79.
#[test]
fn a_store_fills_the_last_sixteen_bytes_of_a_row() {
    let chip = Chip::new(Options::default());
    let (map, tensor) = (chip.allocate(128).unwrap(), chip.allocate(256).unwrap());
    let row = TensorMap::tiled(tensor, 2, &[76], &[], &[32], Swizzle::None);
    chip.write(map, &row.encode().unwrap()).unwrap();
    chip.fill(tensor, 256, 0).unwrap();

    let body = "mad.lo.u32 %r1, %t, 4, %s; st.shared.u32 [%r1], -1; fence.proxy.async; bar.sync 0;
        setp.eq.u32 %p0, %t, 0; mov.u32 %r2, 64;
        @%p0 cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [%buffer, {%r2}], [%s];
        cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;";
    let parameters = map.to_le_bytes();
    let mut launch = Launch::new([1, 1, 1], [32, 1, 1], &parameters);
    launch.shared_bytes = 128;
    chip.launch(&Module::parse(&crate::kernel(body)).unwrap(), &launch).unwrap();

    let mut bytes = [0; 256];
    chip.read(tensor, &mut bytes).unwrap();
    let written: Vec<usize> = (0..128).filter(|column| bytes[2 * column] != 0).collect();
    assert_eq!(written, Vec::from_iter(64..80));
}
