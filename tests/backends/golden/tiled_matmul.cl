// Work-group 8 x 8. Each item computes 4 elements of C.
__attribute__((reqd_work_group_size(8, 8, 1)))
__kernel void compute_C(__global const float *restrict A, __global const float *restrict B,
        __global float *restrict C) {
    __local float A_local[8][16];
    const int io = get_group_id(1);
    const int jo = get_group_id(0);
    const int ii = get_local_id(1);
    const int ji = get_local_id(0);
    const int tk = ii % 2 * 8 + ji;
    const int j = jo * 32 + ji * 4;
    const int i = io * 8 + ii;
    float4 C_private = (float4)(0.0f);
    for (int ko = 0; ko < 24; ko++) {
        const int A_k = ko * 16 + tk;
        barrier(CLK_LOCAL_MEM_FENCE);
        // cache_read(A): the group loads a tile of 8 x 16
        #pragma unroll
        for (int turn = 0; turn < 2; turn++) {
            const int ti = ii / 2 + turn * 4;
            const int A_i = io * 8 + ti;
            A_local[ti][tk] = A[A_i * 384 + A_k];
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int ki = 0; ki < 16; ki++) {
            const int k = ko * 16 + ki;
            C_private += A_local[ii][ki] * *(__global const float4 *)(B + k * 640 + j);
        }
    }
    // cache_write(C): write the result out
    *(__global float4 *)(C + i * 640 + j) = C_private;
}
