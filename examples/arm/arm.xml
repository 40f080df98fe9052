<!-- A simulated six-joint arm, 1.15 m from shoulder to tip. Each joint has a velocity servo. -->
<mujoco model="arm">
  <compiler angle="radian"/>
  <option timestep="0.005" integrator="implicitfast"/>
  <default>
    <joint armature="0.1" damping="1"/>
    <geom type="capsule" contype="1" conaffinity="0"/>
    <velocity kv="60" forcerange="-80 80"/>
  </default>
  <worldbody>
    <geom name="floor" type="plane" size="2 2 0.1" contype="0" conaffinity="1"/>
    <body pos="0 0 0.1" gravcomp="1">
      <joint name="waist" axis="0 0 1" range="-3 3"/>
      <geom fromto="0 0 0 0 0 0.2" size="0.06"/>
      <body pos="0 0 0.2" gravcomp="1">
        <joint name="shoulder" axis="0 1 0" range="-1.8 1.8"/>
        <geom fromto="0 0 0 0 0 0.5" size="0.045"/>
        <body pos="0 0 0.5" gravcomp="1">
          <joint name="elbow" axis="0 1 0" range="-2.6 2.6"/>
          <geom fromto="0 0 0 0 0 0.25" size="0.04"/>
          <body pos="0 0 0.25" gravcomp="1">
            <joint name="forearm" axis="0 0 1" range="-3 3"/>
            <geom fromto="0 0 0 0 0 0.2" size="0.035"/>
            <body pos="0 0 0.2" gravcomp="1">
              <joint name="wrist" axis="0 1 0" range="-2 2"/>
              <geom fromto="0 0 0 0 0 0.1" size="0.03"/>
              <body pos="0 0 0.1" gravcomp="1">
                <joint name="hand" axis="1 0 0" range="-2 2"/>
                <geom fromto="0 0 0 0 0 0.1" size="0.02"/>
                <site name="tip" pos="0 0 0.1"/>
              </body>
            </body>
          </body>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <velocity joint="waist"/>
    <velocity joint="shoulder"/>
    <velocity joint="elbow"/>
    <velocity joint="forearm"/>
    <velocity joint="wrist"/>
    <velocity joint="hand"/>
  </actuator>
</mujoco>
