// numpy's maximum: NaN if either is.
float4 maximum4(float4 a, float4 b) { return a < b || b != b ? b : a; }
float maximum(float a, float b) { return a < b || b != b ? b : a; }

// Work-group 128. Each item computes up to 12 elements of softmax.
__attribute__((reqd_work_group_size(128, 1, 1)))
__kernel void compute_softmax(__global const float *restrict x, __global float *restrict softmax) {
    __local float softmax_max_shared[128];
    __local float softmax_sum_shared[128];
    const int i = get_group_id(0);
    const int item = get_local_id(0);
    // compute_at(softmax_max): the group computes one element
    float4 softmax_max_acc = (float4)(-INFINITY);
    #pragma unroll
    for (int turn = 0; turn < 3; turn++) {
        const int k = item * 4 + turn * 512;
        if (k < 1500)
            softmax_max_acc = maximum4(softmax_max_acc, *(__global const float4 *)(x + i * 1500 + k));
    }
    // combine the lanes
    float softmax_max_total = maximum(
            maximum(maximum(softmax_max_acc.s0, softmax_max_acc.s1), softmax_max_acc.s2),
            softmax_max_acc.s3);
    // reduce_across(item): 128 work-items combine their results, halving each round
    softmax_max_shared[item] = softmax_max_total;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int stride = 64; stride > 0; stride /= 2) {
        if (item < stride)
            softmax_max_shared[item] = maximum(softmax_max_shared[item], softmax_max_shared[item + stride]);
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    float softmax_max = softmax_max_shared[0];
    // compute_at(softmax_sum): the group computes one element
    float4 softmax_sum_acc = (float4)(0.0f);
    #pragma unroll
    for (int turn = 0; turn < 3; turn++) {
        const int k = item * 4 + turn * 512;
        if (k < 1500)
            softmax_sum_acc += exp(*(__global const float4 *)(x + i * 1500 + k) - softmax_max);
    }
    // combine the lanes
    float softmax_sum_total =
            softmax_sum_acc.s0 + softmax_sum_acc.s1 + softmax_sum_acc.s2 + softmax_sum_acc.s3;
    // reduce_across(item): 128 work-items combine their results, halving each round
    softmax_sum_shared[item] = softmax_sum_total;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int stride = 64; stride > 0; stride /= 2) {
        if (item < stride)
            softmax_sum_shared[item] += softmax_sum_shared[item + stride];
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    float softmax_sum = softmax_sum_shared[0];
    #pragma unroll
    for (int turn = 0; turn < 3; turn++) {
        const int j = item * 4 + turn * 512;
        if (j < 1500) {
            *(__global float4 *)(softmax + i * 1500 + j) =
                    exp(*(__global const float4 *)(x + i * 1500 + j) - softmax_max) / softmax_sum;
        }
    }
}
