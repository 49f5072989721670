//! Cuts a batch into runs of one program, in each of which the images share the loads of the weights.

/// More images in a run would save few loads, and only take more memory.
const MOST_IMAGES: usize = 16;

/// The images of each run, if `cores` share a `batch` and a run has room for `most`. The last runs may be
/// short of images and take as long all the same, so the batch is spread evenly.
pub fn images_in_run(batch: usize, cores: usize, most: usize) -> usize {
    let each = batch.div_ceil(cores);
    each.div_ceil(each.div_ceil(most.clamp(1, MOST_IMAGES)))
}
