"""AliceVision's node types and their levels, as of Meshroom 2023.3.0 and of March 2025. A project holds no levels."""

from __future__ import annotations

_STOCK_TYPES = """
    ApplyCalibration CameraCalibration CameraInit CameraLocalization CameraRigCalibration CameraRigLocalization
    CheckerboardCalibration CheckerboardDetection ColorCheckerCorrection ColorCheckerDetection ConvertDistortion
    ConvertMesh ConvertSfMFormat DepthMap DepthMapFilter DepthMapRendering DistortionCalibration
    ExportAnimatedCamera ExportColoredPointCloud ExportDistortion ExportImages ExportMatches ExportMaya ExportUSD
    ExtractMetadata FeatureExtraction FeatureMatching FeatureRepeatability GlobalRotationEstimating GlobalSfM
    ImageMasking ImageMatching ImageMatchingMultiSfM ImageProcessing ImageSegmentation ImportE57 ImportKnownPoses
    IntrinsicsTransforming KeyframeSelection LdrToHdrCalibration LdrToHdrMerge LdrToHdrSampling LidarDecimating
    LidarMerging LidarMeshing LightingCalibration LightingEstimation MaskProcessing MergeMeshes MeshDecimate
    MeshDenoising MeshFiltering Meshing MeshMasking MeshRemoveUnseenFaces MeshResampling NodalSfM NormalIntegration
    NormalMapRendering PanoramaCompositing PanoramaEstimation PanoramaInit PanoramaMerging PanoramaPostProcessing
    PanoramaPrepareImages PanoramaSeams PanoramaWarping PhotometricStereo PrepareDenseScene Publish
    RelativePoseEstimating ScenePreview SelectConnectedViews SfMAlignment SfMBootStraping SfMChecking SfMColorizing
    SfMDistances SfMExpanding SfMFilter SfMMerge SfMPoseInjecting SfMSplitReconstructed SfMSurveyInjecting SfMToRig
    SfMTransfer SfMTransform SfMTriangulation SketchfabUpload SphereDetection Split360Images StructureFromMotion
    Texturing TracksBuilding
"""
STOCK_TYPES = frozenset(_STOCK_TYPES.split())

_CPU, _RAM = {"cpu": "intensive"}, {"ram": "intensive"}
_LEVELS = {
    "DepthMap": {"gpu": "intensive"},
    "DepthMapFilter": {"gpu": "normal"},
    "ImageSegmentation": {"gpu": "intensive"},
    "LdrToHdrCalibration": _CPU,
    "LidarDecimating": _CPU | _RAM,
    "LidarMerging": _CPU | _RAM,
    "LidarMeshing": _CPU | _RAM,
    "Meshing": _CPU | _RAM,
    "MeshRemoveUnseenFaces": _CPU,
    "PanoramaCompositing": _CPU | _RAM,
    "PanoramaMerging": _RAM,
    "PanoramaPostProcessing": _RAM,
    "PanoramaSeams": _CPU | _RAM,
    "SfmExpanding": _CPU | _RAM,
    "StructureFromMotion": _CPU | _RAM,
    "Texturing": _CPU | _RAM,
}


def levels_of(node_type: str, *, is_before_2025: bool) -> dict[str, str]:
    """Return the levels that are not the defaults."""
    return {} if is_before_2025 and node_type == "StructureFromMotion" else _LEVELS.get(node_type, {})


def memory_level(node_type: str | None, ram: str) -> str:
    """Return the ram level to size a node by. Before 2025, Meshroom gave SfM a level that no real scan fits in."""
    return "intensive" if node_type == "StructureFromMotion" and ram == "normal" else ram
