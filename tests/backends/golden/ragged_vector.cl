// Work-group 251. Each item computes up to 4 elements of y.
__attribute__((reqd_work_group_size(251, 1, 1)))
__kernel void compute_y(__global const float *restrict x, __global float *restrict y) {
    const int item = get_local_id(0);
    if (item * 4 < 1000) {
        *(__global float4 *)(y + item * 4) = *(__global const float4 *)(x + item * 4) * 2.0f;
    } else {
        #pragma unroll
        for (int lane = 0; lane < 4; lane++) {
            if (item * 4 + lane < 1003)
                y[item * 4 + lane] = x[item * 4 + lane] * 2.0f;
        }
    }
}
