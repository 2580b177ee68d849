// numpy's maximum: NaN if either is.
float4 maximum4(float4 a, float4 b) { return a < b || b != b ? b : a; }
float maximum(float a, float b) { return a < b || b != b ? b : a; }

// What another work-item of this warp holds: the one whose number differs from ours in the bits of `flip`.
inline uint shuffle_xor(uint x, int flip) {
    __asm__ volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, 0xffffffff;" : "+r"(x) : "r"(flip));
    return x;
}

// Work-group 128. Each item computes up to 12 elements of softmax.
__attribute__((reqd_work_group_size(128, 1, 1)))
__kernel void compute_softmax(__global const float *restrict x, __global float *restrict softmax) {
    __local float softmax_max_shared[4];
    __local float softmax_sum_shared[4];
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
    // reduce_across(item): 128 work-items combine their results, by shuffles within each 32
    for (int stride = 16; stride > 0; stride /= 2) {
        const float other = as_float(shuffle_xor(as_uint(softmax_max_total), stride));
        softmax_max_total = maximum(softmax_max_total, other);
    }
    if (item % 32 == 0)
        softmax_max_shared[item / 32] = softmax_max_total;
    softmax_max_total = -INFINITY;
    barrier(CLK_LOCAL_MEM_FENCE);
    #pragma unroll
    for (int sub_group = 0; sub_group < 4; sub_group++)
        softmax_max_total = maximum(softmax_max_total, softmax_max_shared[sub_group]);
    float softmax_max = softmax_max_total;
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
    // reduce_across(item): 128 work-items combine their results, by shuffles within each 32
    for (int stride = 16; stride > 0; stride /= 2) {
        const float other = as_float(shuffle_xor(as_uint(softmax_sum_total), stride));
        softmax_sum_total += other;
    }
    if (item % 32 == 0)
        softmax_sum_shared[item / 32] = softmax_sum_total;
    softmax_sum_total = 0.0f;
    barrier(CLK_LOCAL_MEM_FENCE);
    #pragma unroll
    for (int sub_group = 0; sub_group < 4; sub_group++)
        softmax_sum_total += softmax_sum_shared[sub_group];
    float softmax_sum = softmax_sum_total;
    #pragma unroll
    for (int turn = 0; turn < 3; turn++) {
        const int j = item * 4 + turn * 512;
        if (j < 1500) {
            *(__global float4 *)(softmax + i * 1500 + j) =
                    exp(*(__global const float4 *)(x + i * 1500 + j) - softmax_max) / softmax_sum;
        }
    }
}
