# 32-pixel photos on two CPU cores, with mild crops and no blur for such small images.
epochs: 36
first_view: {crop_area: 0.3, blur: 0}
second_view: {crop_area: 0.3, blur: 0, solarize: 0}
optimizer: {warmup_fraction: 0.05}
eval_every: 1500
