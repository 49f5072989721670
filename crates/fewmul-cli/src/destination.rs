//! Where results are written. A file appears whole or not at all, and never replaces an input.

use std::{
    collections::HashSet,
    ffi::OsStr,
    fs,
    io::Write,
    path::{self, Path, PathBuf},
};

use fewmul::internal::{check_folder, write_whole};
use image::ImageFormat;

use crate::{
    error::{Error, Result},
    signals,
};

/// The kinds of file that the command reads and writes.
#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Picture(ImageFormat),
    Npy,
    Npz,
}

impl Format {
    /// By the extension, in either case.
    pub fn of(path: &Path) -> Option<Self> {
        match path.extension()?.to_ascii_lowercase().to_str()? {
            "npy" => Some(Self::Npy),
            "npz" => Some(Self::Npz),
            other => ImageFormat::from_extension(other)
                .filter(|f| f.reading_enabled())
                .map(Self::Picture),
        }
    }

    fn extension(self) -> &'static str {
        match self {
            Self::Picture(format) => format.extensions_str()[0],
            Self::Npy => "npy",
            Self::Npz => "npz",
        }
    }
}

/// What `-o` says.
pub enum Destination {
    Unset,
    File(PathBuf, Format),
    Folder(PathBuf),
}

impl Destination {
    pub fn new(output: Option<&Path>, jobs: usize) -> Result<Self> {
        let Some(path) = output else { return Ok(Self::Unset) };
        let is_folder = path.is_dir() || path.to_string_lossy().ends_with(path::is_separator);
        let problem = match Format::of(path) {
            _ if is_folder => return Ok(Self::Folder(path.into())),
            Some(format) if jobs == 1 => return Ok(Self::File(path.into(), format)),
            Some(_) => format!("is one file, but there are {jobs} inputs; name a folder"),
            None if jobs > 1 || path.extension().is_none() => return Ok(Self::Folder(path.into())),
            None => {
                "must be a folder, or end in .png, .jpg, .webp, .bmp, .tiff, .npy or .npz".into()
            }
        };
        Err(Error::Usage(format!("-o '{}' {problem}", path.display())))
    }
}

/// Writes the files of one command.
pub struct Writer {
    /// With links resolved.
    inputs: HashSet<PathBuf>,
    /// In lower case, which some file systems do not tell from upper case.
    names_given: HashSet<String>,
}

impl Writer {
    /// Fails now on what would otherwise fail after the model has run.
    pub fn new<'a>(
        destination: &Destination,
        inputs: impl Iterator<Item = &'a Path>,
    ) -> Result<Self> {
        let inputs = inputs.filter_map(|path| path.canonicalize().ok()).collect();
        let writer = Self { inputs, names_given: HashSet::new() };
        match destination {
            Destination::Unset => {}
            Destination::Folder(path) => {
                fs::create_dir_all(path).map_err(|e| Error::write(path, e))?
            }
            Destination::File(path, _) => writer.check_file(path)?,
        }
        Ok(writer)
    }

    /// Fails if `path` is an input, or has no folder to be in.
    pub fn check_file(&self, path: &Path) -> Result<()> {
        self.refuse_input(path)?;
        check_folder(path).map_err(|cause| Error::write(path, cause))
    }

    /// A path in `folder` that no earlier job has had, as `a.jpg` and `a.png` otherwise would.
    pub fn unique_path(&mut self, folder: &Path, stem: &OsStr, format: Format) -> PathBuf {
        let mut attempt = 1;
        loop {
            let mut name = stem.to_owned();
            if attempt > 1 {
                name.push(format!("-{attempt}"));
            }
            name.push(format!(".{}", format.extension()));
            if self.names_given.insert(name.to_string_lossy().to_lowercase()) {
                return folder.join(name);
            }
            attempt += 1;
        }
    }

    pub fn write(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        self.refuse_input(path)?;
        signals::deferred(|| write_whole(path, |mut file| file.write_all(bytes)))
            .map_err(|cause| Error::write(path, cause))
    }

    fn refuse_input(&self, path: &Path) -> Result<()> {
        match path.canonicalize().is_ok_and(|real| self.inputs.contains(&real)) {
            true => {
                Err(Error::write(path, "it is one of the inputs; choose another place with -o"))
            }
            false => Ok(()),
        }
    }
}
