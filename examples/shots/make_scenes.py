"""Saves two tiny animations of Blender's default cube: blender -b --factory-startup -P make_scenes.py"""

from pathlib import Path

import bpy

scene, cube = bpy.context.scene, bpy.data.objects["Cube"]
scene.render.engine = "CYCLES"
scene.render.resolution_x, scene.render.resolution_y = 64, 36
scene.cycles.samples, scene.cycles.use_denoising = 1, False
Path("scenes").mkdir(exist_ok=True)

for name, channel in (("spin", "rotation_euler"), ("rise", "location")):
    cube.animation_data_clear()
    for frame, value in ((1000, 0.0), (1012, 1.5)):
        getattr(cube, channel).z = value
        cube.keyframe_insert(channel, frame=frame)
    bpy.ops.wm.save_as_mainfile(filepath=str(Path(f"scenes/{name}.blend").absolute()))
