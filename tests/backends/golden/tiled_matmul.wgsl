@group(0) @binding(1) var<storage, read> A: array<f32>;
@group(0) @binding(3) var<storage, read> B: array<vec4<f32>>;
@group(0) @binding(5) var<storage, read_write> C: array<vec4<f32>>;
var<workgroup> A_local: array<array<f32, 16>, 8>;

// Work-group 8 x 8. Each item computes 4 elements of C.
@compute @workgroup_size(8, 8, 1)
fn compute_C(@builtin(workgroup_id) group_id: vec3<u32>, @builtin(local_invocation_id) local_id: vec3<u32>) {
    let io = i32(group_id.y);
    let jo = i32(group_id.x);
    let ii = i32(local_id.y);
    let ji = i32(local_id.x);
    let tk = ii % 2 * 8 + ji;
    let A_i = io * 8 + ii / 2;
    let i = io * 8 + ii;
    var C_private: vec4<f32> = vec4<f32>(0.0f);
    for (var ko = 0; ko < 24; ko++) {
        let A_k = ko * 16 + tk;
        workgroupBarrier();
        // cache_read(A): the group loads a tile of 8 x 16
        A_local[ii / 2][tk] = A[A_i * 384 + A_k];
        A_local[ii / 2 + 4][tk] = A[A_i * 384 + A_k + 1536];
        workgroupBarrier();
        for (var ki = 0; ki < 16; ki++) {
            let k = ko * 16 + ki;
            C_private += A_local[ii][ki] * B[k * 160 + jo * 8 + ji];
        }
    }
    // cache_write(C): write the result out
    C[i * 160 + jo * 8 + ji] = C_private;
}
