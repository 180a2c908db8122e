from .evaluation import evaluate_mesh as evaluate_mesh
from .export import NoSurfaceError as NoSurfaceError, mesh_resolution as mesh_resolution
from .extraction import extract_mesh as extract_mesh
from .field import Field as Field
from .files import save_mesh as save_mesh
from .settings import (
    EvaluateSettings as EvaluateSettings,
    ExportSettings as ExportSettings,
    MeshSettings as MeshSettings,
)
from .verbs import (
    depth_verb as depth_verb,
    evaluate_verb as evaluate_verb,
    export_and_score as export_and_score,
    export_verb as export_verb,
    mesh_verb as mesh_verb,
)
