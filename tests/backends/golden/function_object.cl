// An index that only run time can vouch for. A bad one is reported, and element 0 stands in for it.
int checked_index(long at, long extent, __global int *status) {
    if (at >= -extent && at < extent)
        return at < 0 ? at + extent : at;
    status[0] = 1;
    status[1] = convert_int_sat(at);
    status[2] = extent;
    return 0;
}

// a + b, which wraps as in numpy. In C, a signed overflow is undefined.
int wrapping_add_int(int a, int b) { return as_int(as_uint(a) + as_uint(b)); }

typedef struct {
    long radius;
    __global const uchar *image;
    int image_size0;
    int image_size1;
    __global const int *levels;
    int levels_size;
    __global int *out;
    int out_size0;
    int out_size1;
    __global int *status;
} BlurClosure;

// a // b, as numpy defines it.
int floor_divide_int32(int a, int b) {
    if (b == 0)
        return 0;
    if (b == -1)
        return (int)(0u - (uint)a);
    const int rest = a - a / b * b;
    return rest != 0 && (rest < 0) != (b < 0) ? a / b - 1 : a / b;
}

void blur(const BlurClosure *self, int row, int column) {
    int total = 0;
    long count = 0L;
    const long start = -self->radius;
    const long stop = self->radius + 1L;
    for (int dx = (int)start; dx < (int)stop; dx++) {
        const long x = (long)column + (long)dx;
        if (0L <= x && x < (long)self->image_size1) {
            total = wrapping_add_int(total, self->levels[checked_index(
                    self->image[(int)x + row * self->image_size1],
                    self->levels_size, self->status)]);
            count += 1L;
        }
    }
    self->out[row * self->out_size1 + column] = floor_divide_int32(total, (int)count);
}

// Work-group 256. Each item calls blur once.
__attribute__((reqd_work_group_size(256, 1, 1)))
__kernel void run_blur(__global const uchar *restrict image, __global const int *restrict levels,
        __global int *restrict out, __global int *restrict status, long radius, int image_size0,
        int image_size1, int levels_size, int out_size0, int out_size1, int row_range, int column_range) {
    const BlurClosure self = {.radius = radius, .image = image, .image_size0 = image_size0,
            .image_size1 = image_size1, .levels = levels, .levels_size = levels_size, .out = out,
            .out_size0 = out_size0, .out_size1 = out_size1, .status = status};
    const int group = get_group_id(0);
    const int item = get_local_id(0);
    const int block_count = (column_range + 255) / 256;
    const int block = group % block_count;
    const int column = block * 256 + item;
    const int row = group / block_count;
    if (column < column_range)
        blur(&self, row, column);
}
