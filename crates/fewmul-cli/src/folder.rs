//! Which of a folder's files are inputs.

use std::{
    fs,
    path::{Path, PathBuf},
};

use image::ImageFormat;

use crate::{Error, Result, console, destination::Format};

/// The extensions of pictures that `image` has no name for: phones', cameras' and scanners'.
const OTHER_PICTURES: [&str; 9] = ["heic", "heif", "jxl", "jp2", "dng", "cr2", "nef", "arw", "dcm"];

/// Whether `path` is an ONNX tensor. Only the extension tells, since it has no magic number.
pub fn is_pb(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("pb"))
}

/// The pictures and arrays directly in `folder`, in the order of their names.
pub fn list_folder(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).map_err(|cause| Error::read(folder, cause))? {
        let entry = entry.map_err(|cause| Error::read(folder, cause))?;
        let starts_with = |start: &[u8]| entry.file_name().as_encoded_bytes().starts_with(start);
        let path = entry.path();
        // macOS leaves a hidden `._photo.jpg`, which is no picture, beside `photo.jpg`.
        if starts_with(b".") || path.is_dir() {
            continue;
        }
        let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        // ONNX's test data keeps the expected `output_0.pb` beside `input_0.pb`.
        if Format::of(&path).is_some_and(|own| own != Format::Json)
            || (is_pb(&path) && !starts_with(b"output_"))
        {
            files.push(path);
        } else if ImageFormat::from_extension(&extension).is_some()
            || OTHER_PICTURES.contains(&&*extension)
        {
            console::note_once(format_args!(
                "the .{extension} files in '{}' are skipped; convert them to PNG",
                folder.display()
            ));
        }
    }
    if files.is_empty() {
        let problem = "the folder holds no pictures, .npy, .npz or .pb files";
        return Err(Error::unsuitable(folder, problem));
    }
    files.sort();
    Ok(files)
}
