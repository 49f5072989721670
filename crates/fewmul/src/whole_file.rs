//! Writes a file so that it appears whole or not at all.

use std::{
    fs::{self, File},
    io,
    path::Path,
};

/// Has `write` fill a file beside `path`, and then renames that, which is atomic.
pub fn write_whole<E: From<io::Error>>(
    path: &Path,
    write: impl FnOnce(&File) -> Result<(), E>,
) -> Result<(), E> {
    // `File::create_new` gives the usual permissions, where a temporary file's would be private.
    let file = tempfile::Builder::new().make_in(folder_of(path), |at| File::create_new(at))?;
    write(file.as_file())?;
    file.persist(path).map_err(io::Error::from)?;
    Ok(())
}

/// Fails if `path` has no folder to be in.
pub fn check_folder(path: &Path) -> io::Result<()> {
    fs::metadata(folder_of(path)).map(drop)
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
