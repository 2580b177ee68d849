// Work-group 32 x 8. Each item computes 4 elements of y.
__attribute__((reqd_work_group_size(32, 8, 1)))
__kernel void compute_y(__global const uint *restrict x, __global uint *restrict y) {
    __local uint x_local[32][33];
    const int io = get_group_id(1);
    const int jo = get_group_id(0);
    const int y_index = get_local_id(1);
    const int ji = get_local_id(0);
    const int x_i = io * 32 + ji;
    const int j = jo * 32 + ji;
    // cache_read(x): the group loads a tile of 32 x 32
    #pragma unroll
    for (int turn = 0; turn < 4; turn++) {
        const int tj = y_index + turn * 8;
        const int x_j = jo * 32 + tj;
        x_local[tj][ji] = x[x_j * 512 + x_i];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    #pragma unroll
    for (int turn = 0; turn < 4; turn++) {
        const int i = io * 32 + y_index + turn * 8;
        y[i * 1024 + j] = x_local[ji][turn * 8 + y_index];
    }
}
